import sys

import transformers

from . import MODEL_TYPES, measure


def main():
    transformers.logging.set_verbosity_error()
    for model_type in sys.argv[1:] or MODEL_TYPES:
        try:
            gap, effect, distinct = measure(model_type)
            verdict = "usable" if gap < 2e-3 and effect > 0.05 else "unusable"
            verdict += f"\tgap {gap:.1e}\teffect {effect:.2f}\t{distinct} distinct tokens"
        except Exception as error:  # One broken type must not hide the rest.
            verdict = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        print(f"{model_type}\t{verdict}", flush=True)


if __name__ == "__main__":
    main()
