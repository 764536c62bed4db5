"""What every back end must do. Each test runs once on each, through the `backend` fixture."""
