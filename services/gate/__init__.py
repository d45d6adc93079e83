"""The `gate` process: an MQTT-aware reverse proxy in front of the broker."""
