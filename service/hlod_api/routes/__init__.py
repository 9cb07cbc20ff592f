"""Holds the routes, with a module for each kind of object."""
