"""Settings, records, errors, the object store and the job queue, shared by all service roles."""
