"""``analyse``, and what it can add. Nothing here touches a file."""
