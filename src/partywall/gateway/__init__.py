"""The API port. pipeline.py has a request's whole path; the other modules here are its stages."""
