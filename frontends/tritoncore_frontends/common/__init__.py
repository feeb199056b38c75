"""What every protocol shares: access, limits, parameters, delivery, TLS and compression."""
