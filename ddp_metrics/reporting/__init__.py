"""Progress lines and periodic reports."""
