import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
settings.load_profile("seeded")

# Container images often set this, and each new process would then compile NTP and the newest
# PyTorch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
