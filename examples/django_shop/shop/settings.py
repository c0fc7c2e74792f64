import os
from pathlib import Path

DATABASE_FILE = Path(__file__).resolve().parents[1] / "shop.sqlite3"

SECRET_KEY = os.environ.get("SECRET_KEY", "for this example only")
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
ROOT_URLCONF = "shop.views"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["potatoq.contrib.django", "shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": DATABASE_FILE,
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}

# With the project's own database as the broker, an order and its task are one transaction.
POTATOQ = {"broker_url": f"sqlite:///{DATABASE_FILE}"}
