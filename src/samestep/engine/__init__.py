"""The step, which is `training.Stepper._train`, and evaluation."""
