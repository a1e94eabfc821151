"""Durable execution: trainers, their supervisor and the store."""
