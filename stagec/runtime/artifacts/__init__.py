"""The one format of compiled programs: for the cache, artifacts and pickles. It holds no pickle.

docs/deploying.md specifies it. Every later release must go on reading what it describes.
"""
