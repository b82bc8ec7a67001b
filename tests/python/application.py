"""Migrates Django's own applications into the database on the given port, and fills them."""

import sys

import django
from django.apps import apps
from django.conf import settings
from django.core.management import call_command

APPLICATIONS = ["admin", "auth", "contenttypes", "flatpages", "redirects", "sessions", "sites"]

settings.configure(
    INSTALLED_APPS=[f"django.contrib.{name}" for name in APPLICATIONS],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "USER": "postgres",
            "HOST": "127.0.0.1",
            "PORT": sys.argv[1],
        }
    },
    SECRET_KEY="for a test",
    SITE_ID=1,
)
django.setup()
call_command("migrate")

group = apps.get_model("auth.Group").objects.create(name="editors")
group.permissions.set(apps.get_model("auth.Permission").objects.all())
users = apps.get_model("auth.User").objects
for number in range(20):
    users.create(username=f"user {number}").groups.add(group)
users.filter(id__gt=15).delete()
apps.get_model("flatpages.FlatPage").objects.create(url="/", title="Größe").sites.add(1)

# Back to the start for one application, and forwards again: its tables are dropped and made anew.
call_command("migrate", "redirects", "zero")
call_command("migrate")
apps.get_model("redirects.Redirect").objects.create(site_id=1, old_path="/a", new_path="/b")
