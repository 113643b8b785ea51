from support.service_fixtures import *  # noqa: F403
