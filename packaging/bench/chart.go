package main

import (
	"fmt"
	"html"
	"slices"
	"strings"
)

// The chart's measures are pixels.
const (
	chartWidth, barsLeft, barsWidth      = 860, 180, 560
	barHeight, lineHeight, headingHeight = 15, 42, 34
	ourColour, peerColour, limitColour   = "#1f6feb", "#e8912d", "#d8dee4"
)

// drawing is the body of an SVG image, and how far down it reaches.
type drawing struct {
	strings.Builder
	y int
}

func (d *drawing) text(x float64, y int, attributes, text string) {
	fmt.Fprintf(d, `<text x="%.0f" y="%d"%s>%s</text>`+"\n", x, y, attributes, html.EscapeString(text))
}

func (d *drawing) box(x float64, y int, width float64, height int, colour string) {
	fmt.Fprintf(d, `<rect x="%.0f" y="%d" width="%.1f" height="%d" fill="%s"/>`+"\n", x, y, width, height, colour)
}

// chart draws llmd and its peer in front of the limit, with a panel for each work of the first table. It is empty if that table is.
func (r *report) chart() string {
	var works []string
	panels := map[string][]line{}
	for _, l := range r.Lines {
		if l.Table == byFormat && len(l.Ours.Samples) > 0 {
			if panels[l.Work] = append(panels[l.Work], l); !slices.Contains(works, l.Work) {
				works = append(works, l.Work)
			}
		}
	}
	if works == nil {
		return ""
	}
	d := &drawing{y: 62}
	title := fmt.Sprintf("Tokens a second on %s", r.Card)
	d.text(16, 26, ` font-size="16" font-weight="bold"`, title)
	for i, key := range [][2]string{{ourColour, "llmd"}, {peerColour, "llama.cpp"}, {limitColour, "the card's limit"}} {
		d.box(float64(16+100*i), 40, 12, 12, key[0])
		d.text(float64(33+100*i), 50, "", key[1])
	}
	for _, work := range works {
		d.panel(work, panels[work])
	}
	return fmt.Sprintf(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>%s</title>
<rect width="100%%" height="100%%" fill="#fff"/>
%s</svg>
`, chartWidth, d.y+8, html.EscapeString(title), d.String())
}

func (d *drawing) panel(work string, lines []line) {
	d.text(16, d.y+22, ` font-size="14" font-weight="bold"`, work)
	d.y += headingHeight
	var longest float64
	for _, l := range lines {
		longest = max(longest, l.Ours.Median, l.Peer.Median, l.Limit)
	}
	scale := barsWidth / longest
	for _, l := range lines {
		if l.Limit > 0 {
			d.box(barsLeft, d.y-2, l.Limit*scale, 2*barHeight+4, limitColour)
			d.text(chartWidth-16, d.y+barHeight+4, ` text-anchor="end" fill="#59636e"`, "limit "+formatNumber(l.Limit))
		}
		d.bar(d.y, l.Model, l.Ours.Median, scale, ourColour)
		if l.Peer.Median > 0 {
			d.bar(d.y+barHeight, l.PeerName, l.Peer.Median, scale, peerColour)
		}
		d.y += lineHeight
	}
}

func (d *drawing) bar(y int, name string, value, scale float64, colour string) {
	d.text(barsLeft-8, y+12, ` text-anchor="end"`, name)
	d.box(barsLeft, y, value*scale, barHeight-1, colour)
	d.text(barsLeft+value*scale+4, y+12, "", formatNumber(value))
}
