"""What a learner holds for each stream, and how events become its steps."""
