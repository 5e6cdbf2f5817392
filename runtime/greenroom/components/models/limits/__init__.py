"""Rate limits: a user sets a RateLimit, and the Limiter keeps an EndpointQueue for each endpoint."""
