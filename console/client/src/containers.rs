//! Containers that no service accounts for.
