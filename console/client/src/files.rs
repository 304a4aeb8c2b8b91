//! Files in a service's data folder.
