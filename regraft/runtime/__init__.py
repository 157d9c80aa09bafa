"""What runs a step: requests, the scheduler, the stepper, the executor and speculation."""
