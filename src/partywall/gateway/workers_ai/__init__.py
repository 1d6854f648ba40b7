"""The routes of Workers AI's REST API."""
