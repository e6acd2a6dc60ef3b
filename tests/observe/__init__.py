"""What users see of their containers' connections: bytes, the log, `explain`, and the cure for each reason."""
