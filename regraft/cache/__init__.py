"""Cache specs, the memory behind them, and the bookkeeping of pages, state slots and prefixes."""
