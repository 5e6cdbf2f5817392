"""Getting a request to a server and its reply back, in either format. `route` steers the attempts."""
