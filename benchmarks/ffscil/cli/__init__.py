"""The command line. Commands import what they need late, so that listing and help stay instant."""
