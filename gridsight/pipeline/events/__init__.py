"""Events, from the cameras to a database, and from there to MQTT brokers and webhooks."""
