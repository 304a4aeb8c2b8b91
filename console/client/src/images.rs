//! Building images, and getting them to nodes.
