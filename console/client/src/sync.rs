//! Making the fleet match the services folder.
