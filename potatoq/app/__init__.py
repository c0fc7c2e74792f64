"""The app, its settings, its tasks, and how they are sent."""
