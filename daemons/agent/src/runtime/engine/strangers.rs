//! Containers that this agent does not manage.
