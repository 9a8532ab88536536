package install

import (
	"bytes"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/mod/modfile"
	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"
)

const (
	modulePath = "github.com/colonymq/colony"
	root       = "../.."
)

func TestRootPackageNeedsNeitherNSQDNorOpenTelemetry(t *testing.T) {
	t.Parallel()
	packages := run(t, root, nil, "go", "list", "-deps", ".")
	assert.Contains(t, packages, "github.com/nsqio/go-nsq")
	assert.NotContains(t, packages, "github.com/nsqio/nsq/")
	assert.NotContains(t, packages, "opentelemetry")
}

// Each requirement in go.mod, even one that only a test or an example imports,
// raises that module's version in every application that imports colony.
func TestRootModuleRequiresNeitherPrometheusNorProtobuf(t *testing.T) {
	t.Parallel()
	content, err := os.ReadFile(filepath.Join(root, "go.mod"))
	require.NoError(t, err)
	file, err := modfile.Parse("go.mod", content, nil)
	require.NoError(t, err)
	require.NotEmpty(t, file.Require)
	for _, r := range file.Require {
		assert.NotRegexp(t, "prometheus|protobuf", r.Mod.Path, "move what needs it to a module of its own, like examples/orders")
	}
}

func TestReadmeProgramRunsFromAClone(t *testing.T) {
	t.Parallel()
	clone, err := filepath.Abs(root)
	require.NoError(t, err)
	runReadme(t, nil, "mod", "edit", "-replace", modulePath+"="+clone)
}

func TestInstallFromAGitURL(t *testing.T) {
	env := isolated(t)
	repository := snapshot(t)
	config := filepath.Join(t.TempDir(), "gitconfig")
	env = append(env, "GIT_CONFIG_GLOBAL="+config, "GOPRIVATE=github.com/colonymq")
	for _, args := range [][]string{
		{"config", "--global", "url.file://" + filepath.ToSlash(repository) + ".insteadOf", "https://" + modulePath},
		{"init", "--initial-branch=main"},
		{"add", "."},
		{"-c", "user.name=colony", "-c", "user.email=colony@localhost", "commit", "--message=Snapshot"},
	} {
		run(t, repository, env, "git", args...)
	}
	runReadme(t, env, "get", modulePath+"@main")
	installCommand(t, env, "main")
}

func TestInstallFromAModuleZip(t *testing.T) {
	const version = "v0.0.1"
	env, source, proxy := isolated(t), snapshot(t), t.TempDir()
	var archive bytes.Buffer
	require.NoError(t, zip.CreateFromDir(&archive, module.Version{Path: modulePath, Version: version}, source))
	goMod, err := os.ReadFile(filepath.Join(source, "go.mod"))
	require.NoError(t, err)
	for name, content := range map[string][]byte{
		"list":            []byte(version + "\n"),
		version + ".info": fmt.Appendf(nil, `{"Version": %q}`, version),
		version + ".mod":  goMod,
		version + ".zip":  archive.Bytes(),
	} {
		write(t, filepath.Join(proxy, modulePath, "@v", name), content)
	}

	env = append(env, "GOPROXY=file://"+filepath.ToSlash(proxy)+","+proxies(t), "GONOSUMDB=github.com/colonymq")
	runReadme(t, env, "get", modulePath+"@"+version)
	assert.Contains(t, installCommand(t, env, version), version)
}

// isolated returns an environment with an empty module cache, so that no copy
// of colony comes from the user's or ends up there.
func isolated(t *testing.T) []string {
	if os.Getenv("COLONY_TEST_INSTALL") == "" {
		t.Skip("builds every dependency afresh; set COLONY_TEST_INSTALL=1, as .ci/run does")
	}
	// With -trimpath, the tests can share what one of them has compiled.
	return []string{"GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw -trimpath", "GOPROXY=" + proxies(t)}
}

// proxies puts the user's downloads before the network.
func proxies(t *testing.T) string {
	values := strings.Fields(run(t, root, nil, "go", "env", "GOMODCACHE", "GOPROXY"))
	return "file://" + filepath.ToSlash(values[0]) + "/cache/download," + values[1]
}

// snapshot copies the working tree, without its history.
func snapshot(t *testing.T) string {
	dir := t.TempDir()
	require.NoError(t, fs.WalkDir(os.DirFS(root), ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case path == ".git" && entry.IsDir():
			return fs.SkipDir
		case path == ".git" || !entry.Type().IsRegular():
			return nil
		}
		content, err := os.ReadFile(filepath.Join(root, path))
		write(t, filepath.Join(dir, path), content)
		return err
	}))
	return dir
}

// runReadme makes a module of the README's first program, gets colony with the
// given go command, and compares the program's output with the README's.
func runReadme(t *testing.T, env []string, get ...string) {
	readme, err := os.ReadFile(filepath.Join(root, "README.md"))
	require.NoError(t, err)
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```\n\n```text\n(.*?)```").FindSubmatch(readme)
	require.NotNil(t, blocks, "the README has no program followed by its output")
	require.Equal(t, 1, bytes.Count(readme, []byte("```go\n")), "the README has Go code that this test does not compile")

	dir := t.TempDir()
	write(t, filepath.Join(dir, "main.go"), blocks[1])
	run(t, dir, env, "go", "mod", "init", "hello")
	run(t, dir, env, "go", get...)
	run(t, dir, env, "go", "mod", "tidy")
	assert.Equal(t, string(blocks[2]), run(t, dir, env, "go", "run", "."))
}

// installCommand installs cmd/colony, and returns what it says its version is.
func installCommand(t *testing.T, env []string, version string) string {
	bin := t.TempDir()
	run(t, bin, append(env, "GOBIN="+bin), "go", "install", modulePath+"/cmd/colony@"+version)
	return run(t, bin, nil, filepath.Join(bin, "colony"), "--version")
}

// run returns the standard output of a command that must succeed.
func run(t *testing.T, dir string, env []string, name string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), env...), &stderr
	stdout, err := cmd.Output()
	require.NoError(t, err, "%s\n%s", cmd, &stderr)
	return string(stdout)
}

func write(t *testing.T, path string, content []byte) {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, content, 0o644))
}
