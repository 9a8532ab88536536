package main

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/colonymq/colony"
)

func readLines(t *testing.T, r io.Reader, limit int) (lines []string, err error) {
	in := &input{r: r, askLimit: func() (int, error) { return limit, nil }}
	_, err = in.lines(t.Context(), func(payloads [][]byte) error {
		for _, p := range payloads {
			lines = append(lines, string(p))
		}
		return nil
	})
	return lines, err
}

func TestLinesAreTheSameHoweverTheFileWasSaved(t *testing.T) {
	t.Parallel()
	const text = "1\r\n\r\n \t\n  indented \n\u010a🐜\n\nlast"
	files := map[string]string{"UTF-8": text, "UTF-8 with a BOM": "\ufeff" + text, "with a blank first line": "\n" + text + "\n"}
	for name, order := range map[string]unicode.Endianness{"UTF-16LE": unicode.LittleEndian, "UTF-16BE": unicode.BigEndian} {
		var err error
		files[name], err = unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
		require.NoError(t, err)
	}
	for name, file := range files {
		for _, r := range []io.Reader{strings.NewReader(file), iotest.OneByteReader(strings.NewReader(file))} {
			lines, err := readLines(t, r, 0)
			require.NoError(t, err)
			assert.Equal(t, []string{"1", "  indented ", "\u010a🐜", "last"}, lines, name)
		}
	}
}

func TestLinesWithoutAByteOrderMarkKeepTheirBytes(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"caf\xe9", "1", "\xff", "a\x00b\x00"} {
		lines, err := readLines(t, strings.NewReader(text), 0)
		require.NoError(t, err)
		assert.Equal(t, []string{text}, lines)
	}
}

func TestAShortFirstLineDoesNotWaitForTheSecond(t *testing.T) {
	t.Parallel()
	lines, _ := readLines(t, io.MultiReader(strings.NewReader("1\n"), iotest.ErrReader(errors.New("it read on"))), 0)
	assert.Equal(t, []string{"1"}, lines)
}

// endless counts the bytes that it has yielded, none of which is a newline.
type endless int

func (e *endless) Read(p []byte) (int, error) {
	if *e += endless(len(p)); *e > 64<<20 {
		return 0, errors.New("it read on")
	}
	clear(p)
	return len(p), nil
}

func TestEndlessInputIsRefusedAtTheLimit(t *testing.T) {
	t.Parallel()
	const limit = 2 << 20
	var read endless
	lines, err := readLines(t, io.MultiReader(strings.NewReader("one\n\n"), &read), limit)
	assert.ErrorIs(t, err, colony.ErrTooLarge)
	assert.ErrorContains(t, err, "line 3 ")
	assert.Equal(t, []string{"one"}, lines)
	assert.InDelta(t, limit, int(read), readSize)

	read = 0
	_, err = (&input{r: &read, askLimit: func() (int, error) { return limit, nil }}).all(t.Context())
	assert.ErrorIs(t, err, colony.ErrTooLarge)
	assert.InDelta(t, limit, int(read), readSize)
}
