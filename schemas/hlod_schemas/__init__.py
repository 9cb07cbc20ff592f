"""Defines what the API, the workers and the client share: the API's objects, job messages and settings."""
