"""Runs test code on real ranks, and says what each call should produce."""
