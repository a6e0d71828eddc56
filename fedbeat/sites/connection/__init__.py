"""The WebSocket between a site and the coordinator: authentication, proxies and reconnecting."""
