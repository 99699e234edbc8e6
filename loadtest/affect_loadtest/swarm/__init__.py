"""What runs inside Locust. Importing Locust patches the whole process for gevent, so nothing else imports this."""
