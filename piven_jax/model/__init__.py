"""An encoder, a fitted learner and a calibrator, and their folder."""
