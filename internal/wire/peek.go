package wire

// MayAsk reports whether a record's envelope can have an Ask, without decoding it.
func MayAsk(record []byte) bool { return len(record) > 0 && record[0]&hasAsk != 0 }
