"""What gateways and trainers share: specs, events, stored layouts and results. Nothing here loads torch."""
