//! A node agent, controller and CLI for GPU clouds.
