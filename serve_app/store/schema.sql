-- Format 2 of the SQLite store. Triggers keep each blob's uses and each owner's size.
CREATE TABLE IF NOT EXISTS records (
    number INTEGER PRIMARY KEY,
    owner TEXT NOT NULL,
    id TEXT NOT NULL,
    expires REAL NOT NULL,
    size INTEGER NOT NULL,  -- without its blobs
    digests TEXT NOT NULL,  -- of its blobs, as a JSON list
    value BLOB NOT NULL,
    UNIQUE (owner, id)
);
CREATE INDEX IF NOT EXISTS records_by_age ON records (owner, number);
CREATE INDEX IF NOT EXISTS records_by_expiry ON records (expires);
CREATE TABLE IF NOT EXISTS aliases (owner TEXT, alias TEXT, number INTEGER, PRIMARY KEY (owner, alias)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS aliases_by_record ON aliases (number);
CREATE TABLE IF NOT EXISTS blobs (owner TEXT, digest TEXT, value BLOB NOT NULL, PRIMARY KEY (owner, digest));
-- Apart from the blobs, since SQLite writes a whole row again to change a number in it.
CREATE TABLE IF NOT EXISTS uses (owner TEXT, digest TEXT, count INTEGER, PRIMARY KEY (owner, digest)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS owners (owner TEXT PRIMARY KEY, size INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS links (owner TEXT, former TEXT, PRIMARY KEY (owner, former));

CREATE TRIGGER IF NOT EXISTS record_added AFTER INSERT ON records BEGIN
    INSERT INTO owners VALUES (new.owner, new.size) ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
    INSERT INTO uses SELECT new.owner, value, 1 FROM json_each(new.digests) WHERE true
        ON CONFLICT (owner, digest) DO UPDATE SET count = count + 1;
END;
CREATE TRIGGER IF NOT EXISTS record_removed AFTER DELETE ON records BEGIN
    UPDATE owners SET size = size - old.size WHERE owner = old.owner;
    DELETE FROM aliases WHERE number = old.number;
    UPDATE uses SET count = count - 1 WHERE owner = old.owner AND digest IN (SELECT value FROM json_each(old.digests));
END;
CREATE TRIGGER IF NOT EXISTS blob_unused AFTER UPDATE ON uses WHEN new.count = 0 BEGIN
    DELETE FROM blobs WHERE owner = new.owner AND digest = new.digest;
    DELETE FROM uses WHERE owner = new.owner AND digest = new.digest;
END;
CREATE TRIGGER IF NOT EXISTS blob_added AFTER INSERT ON blobs BEGIN
    UPDATE owners SET size = size + length(new.value) WHERE owner = new.owner;
END;
CREATE TRIGGER IF NOT EXISTS blob_removed AFTER DELETE ON blobs BEGIN
    UPDATE owners SET size = size - length(old.value) WHERE owner = old.owner;
END;
