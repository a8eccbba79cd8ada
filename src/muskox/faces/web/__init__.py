"""The door's routes: DeepStack's API, editing the gallery, and the web page."""
