package openai

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/llmd/llmd/daemon/fault"
	"github.com/llmd/llmd/daemon/httpfront"
	api "github.com/llmd/llmd/schema"
)

var started = time.Now()

// modelCard never has a model's source: a path is none of an HTTP client's business.
type modelCard struct {
	ID      string `json:"id"`
	Object  string `json:"object"`
	Created int64  `json:"created"`
	OwnedBy string `json:"owned_by"`
	// Root is the name that an alias stands for.
	Root        string `json:"root"`
	State       string `json:"state"`
	MaxModelLen *int   `json:"max_model_len"`
}

func modelCards(c *httpfront.Call) (cards []modelCard) {
	for _, m := range c.Models.Catalogue(c.Context()) {
		card := modelCard{Object: "model", Created: started.Unix(), OwnedBy: "llmd", Root: m.Name, State: string(m.State)}
		if m.MaxModelLen > 0 {
			card.MaxModelLen = &m.MaxModelLen
		}
		for _, card.ID = range append([]string{m.Name}, m.Aliases...) {
			cards = append(cards, card)
		}
	}
	return cards
}

func listModels(c *httpfront.Call) error {
	return c.JSON(struct {
		Object string      `json:"object"`
		Data   []modelCard `json:"data"`
	}{"list", modelCards(c)})
}

func showModel(c *httpfront.Call) error {
	name := c.Request.PathValue("name")
	if name == "" {
		return listModels(c)
	}
	var names []string
	cards := modelCards(c)
	for _, card := range cards {
		names = append(names, card.ID)
	}
	for _, spelling := range []string{name, api.TrimHubHost(name)} {
		if i := slices.Index(names, spelling); i >= 0 {
			return c.JSON(cards[i])
		}
	}
	return fault.NotFound.In("model", "no model is called %.200q; the known ones are %s", name, cmp.Or(strings.Join(names, ", "), "none"))
}
