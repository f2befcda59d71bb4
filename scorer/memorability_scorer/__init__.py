"""Prediction of memorability scores from extracted features. The entry point is `scoring.build_result`."""
