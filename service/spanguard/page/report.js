// Draws the waterfalls of the file that `spanguard check --format html` writes.

import { waterfall } from "./waterfall.js";

for (const place of document.querySelectorAll("[data-waterfall]")) {
  const [skeleton, finding] = JSON.parse(place.dataset.waterfall);
  place.replaceWith(waterfall(skeleton, finding, []));
}
