"""The web service: DeepStack's API, and the web page."""
