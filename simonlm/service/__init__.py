"""Who answers a request: routes and the pool of loaded models."""
