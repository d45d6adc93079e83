"""MQTT sockets: TCP, TLS, WebSocket and Unix."""
