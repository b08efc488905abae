//! Jobs, arrays and steps: what a user runs.
