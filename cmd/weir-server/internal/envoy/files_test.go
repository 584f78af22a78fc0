//go:build unix

package envoy_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/weir/weir/cmd/weir-server/internal/configfile"
	"github.com/weir/weir/cmd/weir-server/internal/envoy"
	"github.com/weir/weir/policy"
)

func TestAConfigMapIsReadOnceAndItsSwapIsSeen(t *testing.T) {
	dir := writeFiles(t,
		"..v1/shop.yaml", fileOf("{key: k, "+hourly(10)+"}"), "..v1/more/rules", "domain: other",
		"..v2/shop.yaml", fileOf("{key: k, "+hourly(20)+"}"), "..v2/more/rules", "domain: other",
	)
	in := func(name string) string { return filepath.Join(dir, name) }
	for link, target := range map[string]string{"..data": "..v1", "..next": "..v2", "shop.yaml": "..data/shop.yaml", "more": "..data/more"} {
		require.NoError(t, os.Symlink(target, in(link)))
	}
	files, err := envoy.Files(dir)
	require.NoError(t, err)
	require.Equal(t, []string{in("more/rules"), in("shop.yaml")}, files)
	c, err := envoy.Load(dir)
	require.NoError(t, err)
	r, before := newRig(t, policy.Store{}).openConfig(c), configfile.StampOf(files)
	r.expect("9", "k=a")

	require.NoError(t, os.Rename(in("..next"), in("..data")))
	require.False(t, before.Equal(configfile.StampOf(files)))
	c, err = envoy.Load(dir)
	require.NoError(t, err)
	require.NoError(t, r.Reload(c))
	r.expect("18", "k=a")
}

func TestABadDirectoryIsRefused(t *testing.T) {
	refuse := func(dir, want string) {
		t.Helper()
		_, err := envoy.Load(dir)
		require.ErrorContains(t, err, strings.ReplaceAll(want, "DIR", dir))
	}
	refuse(filepath.Join(t.TempDir(), "missing"), "DIR: no such file")
	refuse(writeFiles(t, ".hidden", "domain: a"), "DIR has no files; put a YAML file there")
	refuse(writeFiles(t, "a", "domain: shop", "b", "domain: shop"), `DIR/b: DIR/a has the domain "shop" too; keep each domain in one file`)

	comment := "\n#" + strings.Repeat("x", 4<<20)
	refuse(writeFiles(t, "a", "domain: a"+comment, "b", "domain: b"+comment), "the files in DIR have more than 8 MiB")
	refuse(writeFiles(t, "a", comment+comment), "DIR/a has more than 8388608 bytes")

	var many []string
	for i := range 1001 {
		many = append(many, fmt.Sprintf("%04d", i), "")
	}
	refuse(writeFiles(t, many...), "DIR/1000 is beyond 1000 files")

	for target, want := range map[string]string{".": "4 levels of directories", "missing": "DIR/link: no such file"} {
		dir := t.TempDir()
		require.NoError(t, os.Symlink(target, filepath.Join(dir, "link")))
		refuse(dir, want)
	}
	dir := t.TempDir()
	require.NoError(t, exec.Command("mkfifo", filepath.Join(dir, "pipe")).Run())
	refuse(dir, "DIR/pipe is neither a file nor a directory")
}
