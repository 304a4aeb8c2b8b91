//! Turns a compose file into a service definition.
