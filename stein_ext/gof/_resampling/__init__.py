"""The bootstraps that calibrate the tests."""
