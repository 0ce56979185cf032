from tests.router.conftest import fake, router, serve_flags, session, start_router  # noqa: F401
