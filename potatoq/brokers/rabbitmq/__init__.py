"""The delivery contract on RabbitMQ. docs/rabbitmq.md names every queue and exchange that it declares."""
