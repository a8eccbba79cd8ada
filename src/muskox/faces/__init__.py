"""Face recognition for a door camera: detection, enrolment, matching and the web service."""
